"""What tests and benchmarks share: small workloads, servers, clusters and records."""
