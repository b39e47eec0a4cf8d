"""The messages of CRI, generated from cri-api's own schema."""

import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.support.needs import need

SERVICE = "runtime.v1.RuntimeService"


@cache
def _pool():
    find = "bash", Path(__file__).with_suffix(".sh"), "find"
    folder = subprocess.run(find, stdout=subprocess.PIPE, text=True).stdout.strip()
    need(folder, "needs cri-api; run tests/lab/install.sh")
    with tempfile.NamedTemporaryFile() as out:
        protoc = sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", "--include_imports"
        schema = "k8s.io/cri-api/pkg/apis/runtime/v1/api.proto"
        subprocess.run([*protoc, f"--descriptor_set_out={out.name}", schema], check=True)
        files = FileDescriptorSet.FromString(out.read()).file
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.Add(file)
    return pool


def message_types(method):
    """Return the classes of its request and of its reply."""
    found = _pool().FindServiceByName(SERVICE).methods_by_name[method]
    return map(message_factory.GetMessageClass, (found.input_type, found.output_type))
