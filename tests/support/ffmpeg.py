"""Runs the ffmpeg program to make real files and to read them independently of dsio.

Tests must use only what FFmpeg 5.1 has, because Debian 12 ships that version.
"""

import json
import math
import shlex
import struct
import subprocess

import av
import numpy as np

from tests.support.build import write

WIDTH, HEIGHT = 64, 48


def _run(program, *arguments):
    result = subprocess.run(
        [program, "-v", "error", *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def pictures(seconds, rate=25):
    """An input in which no two frames are alike."""
    pattern = "geq=lum=100+80*sin(X/7+N*0.9)*cos(Y/5+N*0.37)+X/2:cb=100+Y:cr=128"
    return f"-f lavfi -i color=size={WIDTH}x{HEIGHT}:rate={rate}:duration={seconds},{pattern}"


def tones(seconds, rate=48000, layout="mono", pitch=220):
    """An input with another tone on each channel."""
    count = {"mono": 1, "stereo": 2, "5.1": 6}[layout]
    channels = "|".join(f"0.4*sin(2*PI*{60 if n == 3 else pitch * (n + 1)}*t)" for n in range(count))
    return f"-f lavfi -i aevalsrc={channels}:c={layout}:s={rate}:d={seconds}"


class Ffmpeg:
    def __init__(self, folder):
        self.folder = folder

    def make(self, name, arguments, piped_as=None):
        """A file that is written to a pipe cannot have its header completed."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if piped_as:
            path.write_bytes(_run("ffmpeg", *shlex.split(arguments), "-f", piped_as, "pipe:"))
        else:
            _run("ffmpeg", "-y", *shlex.split(arguments), path)
        return path

    def rotated(self, name, plain, degrees, flip=""):
        """Copy an MP4 with a display matrix that rotates it counter-clockwise and then flips it ("h" or "v").

        FFmpeg has `-display_rotation` only from version 6 on, so this writes the matrix into the track header.
        """
        cos, sin = (round(2**16 * function(math.radians(degrees))) for function in (math.cos, math.sin))
        x, y = -1 if flip == "h" else 1, -1 if flip == "v" else 1
        data = bytearray(plain.read_bytes())
        struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cos * x, -sin * y, 0, sin * x, cos * y)
        return write(self.folder, {name: bytes(data)}) / name

    def remuxed(self, name, original):
        """Copy a video stream into another container with PyAV, since FFmpeg 5.1 drops a rotation in Matroska."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(original) as source, av.open(path, "w") as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux(video=0):
                if packet.size:
                    packet.stream = stream
                    target.mux(packet)
        return path

    def stream(self, path, kind):
        return json.loads(_run("ffprobe", "-select_streams", kind, "-show_streams", "-of", "json", path))["streams"][0]

    def samples(self, path, arguments=""):
        """As (channels, frames)."""
        data = _run("ffmpeg", "-i", path, *shlex.split(arguments), "-f", "f32le", "pipe:")
        channels = int(arguments.split()[-1]) if "-ac" in arguments else self.stream(path, "a")["channels"]
        return np.frombuffer(data, np.float32).reshape(-1, channels).T

    def frames(self, path, size=(HEIGHT, WIDTH)):
        """As (frames, 3, height, width), upright."""
        data = _run(
            "ffmpeg", "-i", path, "-an", "-fps_mode", "passthrough", "-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:"
        )
        return np.frombuffer(data, np.uint8).reshape(-1, *size, 3).transpose(0, 3, 1, 2)


def depth_video(ffmpeg, bits=12, codec="libx265 -x265-params lossless=1:log-level=none", name="depth.mp4"):
    """Return the path of five frames of random codes, and those codes."""
    codes = np.random.default_rng(bits).integers(0, 2**bits, (5, HEIGHT, WIDTH)).astype("<u2")
    source = write(ffmpeg.folder, {"codes": codes.tobytes()}) / "codes"
    arguments = f"-f rawvideo -pix_fmt gray{bits}le -s {WIDTH}x{HEIGHT} -r 10 -i {source} -c:v {codec}"
    return ffmpeg.make(name, arguments), codes
