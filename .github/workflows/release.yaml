# A tag such as v0.2.0 publishes:
#   ghcr.io/OWNER/REPOSITORY:0.2.0               the image, for amd64 and arm64
#   oci://ghcr.io/OWNER/charts/rdma-dra:0.2.0    the chart, which names that image
#   a GitHub release                             the wheel, the chart and install.yaml
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
concurrency: release-${{ github.ref }}
jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Name the image and the chart
        run: |
          # A registry takes only lower-case names.
          {
            echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}"
            echo "CHARTS=oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
            echo "VERSION=${GITHUB_REF_NAME#v}"
          } >>"$GITHUB_ENV"
      - name: Check the tag, and build the wheel and the chart
        run: |
          python -m pip wheel --no-deps --wheel-dir dist .
          python -m pip install --constraint requirements/dev.txt "$(echo dist/*.whl)[demo]"
          python deploy/package.py "$GITHUB_REF_NAME" "$IMAGE" dist
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Publish the image
        uses: docker/build-push-action@v6
        with:
          context: .
          file: deploy/Dockerfile
          platforms: linux/amd64,linux/arm64
          push: true
          tags: ${{ env.IMAGE }}:${{ env.VERSION }}
          labels: |
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
            org.opencontainers.image.revision=${{ github.sha }}
            org.opencontainers.image.version=${{ env.VERSION }}
            org.opencontainers.image.licenses=Apache-2.0
      - name: Publish the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          helm=$(python -c 'from dra_driver.demo import binaries; print(binaries.find("helm"))')
          "$helm" registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          "$helm" push "dist/rdma-dra-$VERSION.tgz" "$CHARTS"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          install="helm install rdma-dra $CHARTS/rdma-dra --version $VERSION -n kube-system"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --title "rdma-dra $VERSION" \
            --notes "Install it with \`$install\`. Read CHANGELOG.md before an upgrade."
