"""Any workload to a Relax module."""
