# Two workers on the first GPU. This exercises ownership and routes; it is no faster than one.
backend: cuda
devices: [0]
workers: 2
memory:
  device: 6 GiB  # for each worker
dashboard: off
