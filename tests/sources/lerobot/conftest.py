import importlib.util
import os

# These run in `make test-lerobot`, which has Python 3.12.
collect_ignore_glob = [] if importlib.util.find_spec("lerobot") else ["test_*.py"]
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
