"""Messages generated from `api/*.proto`, and the gRPC glue for them."""
