# Every GPU of this host, with tiles carried by UCX. It needs the extra ucx-cu12 or ucx-cu13.
backend: cuda
protocol: ucx
trusted_network: true  # UCX listens on every interface, unencrypted
