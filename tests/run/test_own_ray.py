import os
import subprocess
import sys

from tests.support.build import write

SCRIPT = """
import os, ray, dsio

def on_own_ray():
    ray.init("local", num_cpus=1, include_dashboard=False)
    print(ray.get(ray.remote(lambda: "own").remote()))
    ray.shutdown()

on_own_ray()
report = dsio.save_to_disk([{}], "out", engine="ray", map=lambda row: {"home": os.environ["HOME"]})
print(report.engine, ray.is_initialized(), dsio.load_from_disk("out")["home"][0])
on_own_ray()
"""


def test_an_embedded_ray_leaves_the_users_own_working(tmp_path):
    home = write(tmp_path / "home", {"ray_bootstrap_config.yaml": "max_workers: 0"})  # so that it asks no cloud
    environment = os.environ | {"HOME": str(home)}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["own", "ray", "False", str(home), "own"], result.stderr
