"""The process of `kperf bench`: it loads workloads, and checks and times their implementations."""
