import os

# Test workers share the cores, so an idle OpenMP thread must sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OMP_NUM_THREADS", "1")
