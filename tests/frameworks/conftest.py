"""What the tests of every framework share. `topics/frameworks.rs` runs them."""

import os

# With any other, what a framework does not send to Coppice could go to E2B's service.
assert os.environ["E2B_DOMAIN"].endswith(".invalid")

# No framework may report to its makers, or fetch anything from them.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["HARBOR_TELEMETRY"] = "0"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
