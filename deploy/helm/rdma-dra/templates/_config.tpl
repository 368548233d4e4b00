{{/*
The NodeConfig's rules that span several keys, so that Helm refuses a bad config before any agent
sees it. values.schema.json checks each key alone: JSON Schema cannot compare two values, and its
errors name no cure. tests/integration/deploy/test_config_rules.py holds these to the agent's rules.
*/}}
{{- define "rdma-dra.checkConfig" -}}
{{- $names := dict }}
{{- range $n, $group := .groups }}
{{- $at := printf "config.groups[%d]" $n }}
{{- if hasKey $names .name }}
{{- fail (printf "%s.name: %s has that name too. Rename one" $at (get $names .name)) }}
{{- end }}
{{- $_ := set $names .name $at }}
{{- $resource := .resourceName | default "" }}
{{- if and (eq (toString .dra) "false") (not $resource) }}
{{- fail (printf "%s.dra: false leaves no way to ask for these devices. Add a resourceName" $at) }}
{{- end }}
{{- if or (contains "kubernetes.io/" $resource) (hasPrefix "requests." $resource) }}
{{- fail (printf "%s.resourceName: Kubernetes reserves %s. Choose a name such as nvidia.com/rdma0" $at $resource) }}
{{- end }}
{{- with .network }}
{{- if and (eq .type "move") (gt (int $group.shares) 1) }}
{{- fail (printf "%s.network.type: move gives the netdev to one pod. Use macvlan, or shares: 1" $at) }}
{{- end }}
{{- include "rdma-dra.checkNetwork" (list (printf "%s.network" $at) .) }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a field path and a group's `network`. */}}
{{- define "rdma-dra.checkNetwork" -}}
{{- $at := first . }}
{{- $network := last . }}
{{- if eq $network.type "none" }}
{{- range $key, $_ := omit $network "type" }}
{{- fail (printf "%s.%s: has no effect with type none. Remove it, or change the type" $at $key) }}
{{- end }}
{{- end }}
{{- if and $network.vlan (not (has $network.type (list "macvlan" "ipvlan"))) }}
{{- fail (printf "%s.vlan: is for macvlan and ipvlan, not %s. Change one of the two" $at $network.type) }}
{{- end }}
{{- if and $network.pkey (has $network.type (list "move" "macvlan" "ipvlan")) }}
{{- fail (printf "%s.pkey: is for type ipoib, not %s. Change one of the two" $at $network.type) }}
{{- end }}
{{- if hasKey $network "pkey" }}
{{- $key := int64 $network.pkey }}
{{- if eq (mod $key 32768) 0 }}
{{- fail (printf "%s.pkey: expected a partition key from 0x0001 to 0xffff, such as 0x8012, found %v" $at $network.pkey) }}
{{- end }}
{{- if and (not (kindIs "string" $network.pkey)) (ge $key 8000) (le $key 9999) }}
{{- fail (printf `%s.pkey: %d could be hex or decimal. Write "0x%d", or "0x%04x" for the decimal, with the quotes` $at $key $key $key) }}
{{- end }}
{{- end }}
{{- $addresses := pick $network "rangeStart" "rangeEnd" "gateway" }}
{{- $destinations := dict }}
{{- $routes := $network.routes | default list }}
{{- range $n, $route := kindIs "slice" $routes | ternary $routes (list $routes) }}
{{- $route = kindIs "map" $route | ternary $route (dict "destination" $route) }}
{{- $_ := set $destinations (printf "routes[%d]" $n) $route.destination }}
{{- include "rdma-dra.checkSubnet" (list (printf "%s.routes[%d].destination" $at $n) $route.destination) }}
{{- with $route.gateway }}{{ $_ := set $addresses (printf "routes[%d].gateway" $n) . }}{{ end }}
{{- end }}
{{- $subnet := $network.subnet | default "" }}
{{- $order := dict }}
{{- if eq $subnet "host" }}
{{- range $key := list "rangeStart" "rangeEnd" }}
{{- if kindIs "string" (get $network $key) }}
{{- fail (printf "%s.%s: must be an offset with `subnet: host`, such as 128 for 10.1.2.128 in 10.1.2.0/24. Choose a range that no host or switch uses" $at $key) }}
{{- end }}
{{- $_ := set $order $key (get $network $key | int64) }}
{{- end }}
{{- range $key, $_ := omit $addresses "rangeStart" "rangeEnd" }}
{{- fail (printf "%s.%s: comes from each host, with `subnet: host`. Remove it" $at $key) }}
{{- end }}
{{- else }}
{{- range $key, $address := $addresses }}
{{- if not (kindIs "string" $address) }}
{{- fail (printf "%s.%s: is an offset, which needs `subnet: host`. Write an address" $at $key) }}
{{- end }}
{{- end }}
{{- if $subnet }}
{{- include "rdma-dra.checkSubnet" (list (printf "%s.subnet" $at) $subnet) }}
{{- else if or $addresses $destinations }}
{{- fail (printf "%s.subnet: is required with a range, a gateway or routes" $at) }}
{{- end }}
{{- $bits := splitList "/" $subnet | first | include "rdma-dra.bits" }}
{{- $prefix := trunc (splitList "/" $subnet | last | atoi) $bits }}
{{- range $block, $use := dict "127.0.0.0/8" "loopback" "224.0.0.0/4" "multicast" "::1/128" "loopback" "ff00::/8" "multicast" }}
{{- $all := splitList "/" $block | first | include "rdma-dra.bits" }}
{{- $start := trunc (splitList "/" $block | last | atoi) $all }}
{{- if and (eq (len $all) (len $bits)) (or (hasPrefix $start $prefix) (hasPrefix $prefix $start)) }}
{{- fail (printf "%s.subnet: overlaps %s, which is for %s. Choose another subnet" $at $block $use) }}
{{- end }}
{{- end }}
{{- range $key, $address := $addresses }}
{{- $own := include "rdma-dra.bits" $address }}
{{- $linkLocalRouter := and (hasSuffix "gateway" $key) (eq (len $own) 128) (hasPrefix "1111111010" $own) }}
{{- if not (and (eq (len $own) (len $bits)) (or $linkLocalRouter (hasPrefix $prefix $own))) }}
{{- fail (printf "%s.%s: %s is no address in the subnet %s. Change one of the two" $at $key $address $subnet) }}
{{- end }}
{{- $_ := set $order $key $own }}
{{- end }}
{{- range $key, $destination := $destinations }}
{{- if ne (contains ":" $destination) (contains ":" $subnet) }}
{{- fail (printf "%s.%s: must be %s, like the subnet" $at $key (contains ":" $subnet | ternary "IPv6" "IPv4")) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and (hasKey $order "rangeStart") (hasKey $order "rangeEnd") }}
{{- if gt $order.rangeStart $order.rangeEnd }}
{{- fail (printf "%s.rangeEnd: comes before rangeStart %v. Swap them" $at $network.rangeStart) }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a field path and a subnet, which values.schema.json has seen to end in a length. */}}
{{- define "rdma-dra.checkSubnet" -}}
{{- $parts := splitList "/" (last .) }}
{{- $bits := include "rdma-dra.bits" (first $parts) }}
{{- $length := atoi (last $parts) }}
{{- if or (not $bits) (gt $length (len $bits)) (contains "1" (trimPrefix (trunc $length $bits) $bits)) }}
{{- fail (printf "%s: expected a subnet with no host bits set, such as 10.78.0.0/24, found %s" (first .) (last .)) }}
{{- end }}
{{- end -}}

{{/* An IP address as 32 or 128 binary digits. Empty for any other text. */}}
{{- define "rdma-dra.bits" -}}
{{- $bits := "" }}
{{- $halves := list }}
{{- range splitList "::" . }}
{{- $half := "" }}
{{- range $word := empty . | ternary list (splitList ":" .) }}
{{- if regexMatch `^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){4}$` (print $word ".") }}
{{- range splitList "." $word }}{{ $half = printf "%s%08b" $half (atoi .) }}{{ end }}
{{- else if regexMatch "^[0-9a-fA-F]{1,4}$" $word }}
{{- $half = printf "%s%016b" $half (int64 (print "0x" $word)) }}
{{- else }}
{{- $half = print $half "?" }}
{{- end }}
{{- end }}
{{- $halves = append $halves $half }}
{{- end }}
{{- $zeros := sub 128 (len (join "" $halves)) | max 16 | int }}
{{- $bits = join (repeat $zeros "0") $halves }}
{{- if and (not (contains "?" $bits)) (eq (len $bits) (contains ":" . | ternary 128 32)) }}{{ $bits }}{{ end }}
{{- end -}}
