"""Settings that keep every library in this process, and in its children, on this machine."""

import os


def stay_on_this_machine():
    for name in [
        name for name in os.environ if name.startswith("AWS_") or name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")
    ]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_ACCESS_KEY_ID="unused",
        AWS_SECRET_ACCESS_KEY="unused",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_DATASETS_DISABLE_PROGRESS_BARS="1",
        DO_NOT_TRACK="1",
        DAFT_ANALYTICS_ENABLED="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
