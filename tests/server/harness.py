"""Starts the real Triton Inference Server on loopback, and calls it with `tritonclient`."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

HOST = "127.0.0.1"
# Without these, the server listens on every address.
LOOPBACK = [f"--http-address={HOST}", f"--grpc-address={HOST}"]
LOOPBACK += ["--allow-metrics=false", "--allow-sagemaker=false", "--allow-vertex-ai=false"]
PATIENCE = 300


def why_not_installed():
    if not os.environ.get("KL_TEST_SERVER"):
        return "needs KL_TEST_SERVER: a folder that tests/server/setup_server.sh filled"
    return None


def client_module():
    if (folder := os.environ["KL_TEST_SERVER"]) not in sys.path:
        sys.path.append(folder)
    import tritonclient.grpc

    return tritonclient.grpc


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _environment(folder, first_path):
    """The backend embeds an interpreter that may ignore PYTHONPATH. It takes the packages of the `python3` on PATH."""
    venv.create(folder, symlinks=True, clear=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "tests.pth").write_text("\n".join(map(os.path.abspath, filter(None, [first_path, *sys.path]))))
    libraries = [sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH")]
    return os.environ | {
        "PATH": os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": "",
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
    }


class Server:
    """A running server, which loads a model of `repository` when it is asked to. Threads may share it.

    Its models import from `first_path` before this process's own path.
    """

    def __init__(self, repository, log, *flags, first_path=None):
        self.repository, self.log, self.grpc = Path(repository), Path(log), client_module()
        self.Error = self.grpc.InferenceServerException
        self.repository.mkdir(parents=True, exist_ok=True)
        root = Path(os.environ["KL_TEST_SERVER"], "pytriton/tritonserver")
        http_port, grpc_port = _free_ports(2)
        self.address, self.url = f"{HOST}:{grpc_port}", f"http://{HOST}:{http_port}"
        command = [root / "bin/tritonserver", *LOOPBACK, f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
        command += [f"--model-repository={repository}", f"--backend-directory={root / 'backends'}"]
        command += ["--model-control-mode=explicit", *flags]
        environment = _environment(self.repository.with_name(f"{self.repository.name}-python"), first_path)
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, start_new_session=True
            )
        try:
            self._wait_until_live(grpc_port)
            self.client = self.connect()
        except BaseException:
            self.close()
            raise

    def _wait_until_live(self, port):
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
                return
            time.sleep(0.05)
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-4000:]}")

    def connect(self):
        return connect(self.address)

    def load(self, *models):
        """They load side by side."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.client.load_model, models))

    def infer(self, model, inputs, **options):
        """The outputs by name."""
        return outputs_of(self.client.infer(model, tensors(inputs), client_timeout=PATIENCE, **options))

    def stream(self, model, inputs):
        """Each response's outputs, as they come. Closing the generator early cancels the request.

        This release can crash if a request is cancelled just as it ends, so no other is.
        """
        events, ended = queue.Queue(), False
        with self.connect() as client:
            client.start_stream(lambda result, error: events.put((result, error)))
            try:
                client.async_stream_infer(model, tensors(inputs), enable_empty_final_response=True)
                while not ended:
                    result, error = events.get(timeout=PATIENCE)
                    ended = error is not None or result.get_response().parameters["triton_final_response"].bool_param
                    if error is not None:
                        raise error
                    if outputs := outputs_of(result):
                        yield outputs
            finally:
                client.stop_stream(cancel_requests=not ended)

    def counts(self, model, executions=0):
        """The rows that the model has answered and the executions that it took, once those are at least `executions`.

        The server counts an execution only after it has sent the answers.
        """
        deadline = time.monotonic() + PATIENCE
        while True:
            (stats,) = self.client.get_inference_statistics(model).model_stats
            if stats.execution_count >= executions:
                return stats.inference_count, stats.execution_count
            if time.monotonic() > deadline:
                raise TimeoutError(f"{model} has run {stats.execution_count} times, not {executions}.")
            time.sleep(0.01)

    def close(self):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(40)
        with contextlib.suppress(ProcessLookupError):  # Its session holds only itself and its Python processes.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def connect(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    return client_module().InferenceServerClient(address, channel_args=options)


def tensors(inputs):
    grpc, made = client_module(), []
    from tritonclient.utils import np_to_triton_dtype

    for name, value in inputs.items():
        array = np.array([value.encode()], object) if isinstance(value, str) else np.atleast_1d(value)
        made.append(grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array))
    return made


def outputs_of(result):
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}
