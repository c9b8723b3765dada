import gc
import os

from absl import flags

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # `make check-accelerator` names another.
os.environ["JAXORT_CACHE_MB"] = "0"
# Most tests inspect or count compiled programs. tests/interpreter asks for the default.
os.environ.setdefault("JAXORT_COMPILATION", "blocking")
gc.set_threshold(50_000)  # Each full collection walks all that JAX has cached.
flags.FLAGS.mark_as_parsed()  # absltest's temporary directories need this under pytest.
