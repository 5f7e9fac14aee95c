"""A daemon's counters, as rates for `ringway top` and as metrics for Prometheus."""
