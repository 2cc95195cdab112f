import subprocess
import sys
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool

from scheduler.formats import messages

ROOT = Path(__file__).resolve().parents[2]


def test_the_descriptors_are_up_to_date(tmp_path):
    def parsed(folder):
        parse = descriptor_pb2.FileDescriptorSet.FromString
        return {path.name: parse(path.read_bytes()) for path in folder.glob("*.binpb")}

    subprocess.run([sys.executable, ROOT / "tools/build_protos.py", tmp_path], check=True)
    committed = parsed(ROOT / "scheduler/formats/protos")
    assert committed and parsed(tmp_path) == committed, "Run tools/build_protos.py"


def test_the_messages_leave_the_default_pool_to_tensorflow():
    assert messages.GraphDef.DESCRIPTOR.full_name == "tensorflow.GraphDef"
    assert messages.GraphDef.DESCRIPTOR.file.pool is not descriptor_pool.Default()
