# Every GPU of this host, or CPU workers where there is none. These are the defaults.
backend: auto
memory:
  device: 90%  # of each GPU
  host: 50%    # of this host, divided among the workers
peer_access: auto
protocol: tcp
dashboard: 127.0.0.1:8787
