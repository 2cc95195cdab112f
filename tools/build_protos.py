"""Compile the .proto files of scheduler/formats/protos into the descriptors that Trioflow loads.

Usage: python tools/build_protos.py [OUTPUT_FOLDER]
"""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

PROTOS = Path(__file__).resolve().parent.parent / "scheduler" / "formats" / "protos"
# The server's are apart, so that loading a model doesn't wait for them.
SOURCES = {"descriptors.binpb": "*.proto", "serving.binpb": "serving/*.proto"}


def build(output: Path, pattern: str) -> int:
    sources = sorted(source.relative_to(PROTOS).as_posix() for source in PROTOS.glob(pattern))
    include_paths = [f"--proto_path={PROTOS}", f"--proto_path={files('grpc_tools') / '_proto'}"]
    return int(protoc.main(["protoc", *include_paths, f"--descriptor_set_out={output}", *sources]))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else PROTOS
    sys.exit(max(build(folder / name, pattern) for name, pattern in SOURCES.items()))
