"""The settings that keep the cluster of `--ray local` on this machine."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HOME_VARIABLE = "USERPROFILE" if os.name == "nt" else "HOME"
# Ray asks Google's metadata service about any TPU that it finds, and our jobs use none.
INIT_OPTIONS = {"include_dashboard": False, "resources": {"TPU": 0}}


@contextmanager
def loopback_only() -> Iterator[None]:
    """Sets the environment for a new cluster. Ray reads some of it on import, so import Ray inside."""
    with tempfile.TemporaryDirectory(prefix="hubconv-ray-", ignore_cleanup_errors=True) as home:
        # Unless its home has this file, Ray probes the metadata addresses of three clouds, even with usage
        # statistics off (get_cluster_config_to_report in ray/_common/usage/usage_lib.py, Ray 2.61).
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
        settings = {
            HOME_VARIABLE: home,
            # Packages from `pip install --user` must still be found.
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On every platform, this gives the node the loopback address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Otherwise Ray keeps its token in that home, where workers do not look.
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        earlier = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(earlier)
