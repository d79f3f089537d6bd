# Four CPU workers, to try a program and its graphs on a machine with no GPU.
backend: cpu
workers: 4
dashboard: off
