"""Run Python scripts in processes of a fork server, which imports torch and Lightning only once."""

import multiprocessing
import os
import runpy
import socket
import sys
import time

TIMEOUT_SECONDS = 240
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED_MODULES = ["jobs.attack", "jobs.train", "cli.attack", "reporting.dashboard"]
_CONTEXT.set_forkserver_preload([f"sparsegan.{name}" for name in _PRELOADED_MODULES])


def _run_script(arguments, environment, output_connection):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output_connection.fileno(), descriptor)
    output_connection.close()
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class ScriptProcess:
    """Like `python *arguments` in a new session, with additional environment `variables`."""

    def __init__(self, *arguments, **variables):
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        self._reader, writer = _CONTEXT.Pipe(duplex=False)
        arguments = [str(argument) for argument in arguments]
        self._process = _CONTEXT.Process(target=_run_script, args=(arguments, environment, writer))
        self._process.start()
        writer.close()
        self.pid = self._process.pid

    def wait_until(self, predicate):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not predicate():
            assert self._process.is_alive(), self._read_output()
            assert time.monotonic() < deadline, self._kill()
            time.sleep(0.02)

    def wait_for_exit(self, expected_status=0):
        """Return stdout and stderr, once the process and all its descendants have exited."""
        output = self._read_output()
        self._process.join(TIMEOUT_SECONDS)
        assert self._process.exitcode == expected_status, output
        return output

    def _read_output(self):
        output = b""
        while self._reader.poll(TIMEOUT_SECONDS):
            if not (chunk := os.read(self._reader.fileno(), 2**16)):
                return output.decode()
            output += chunk
        raise AssertionError(f"{self._kill()}\n{output.decode()}")

    def _kill(self):
        os.killpg(self.pid, 9)
        return f"Timed out after {TIMEOUT_SECONDS} s."


def find_free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


def start_ranks(*arguments, world_size=2):
    """Start one process for each rank of a node, without a launcher that monitors them."""
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    return [ScriptProcess(*arguments, **rendezvous, LOCAL_RANK=rank) for rank in range(world_size)]
