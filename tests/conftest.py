import os

from hypothesis import settings

os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Triton reads this when it is first imported. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
