"""The Weights & Biases run. It mirrors the run directory, so its failures are only warnings."""

import logging
import os
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import WandbLogger

from sparsegan.config import WandbConfig
from sparsegan.utils.errors import format_exception_message
from sparsegan.utils.files import read_json, write_json

log = logging.getLogger("sparsegan")
STEP_KEY = "trainer/global_step"  # the key under which WandbLogger logs the step
WANDB_RUN_FILE = "wandb.json"  # identifies the W&B run that a resumed run continues
DEFAULT_TIMEOUTS = {"WANDB_INIT_TIMEOUT": 10, "WANDB_FINISH_TIMEOUT": 20}  # in seconds


class SafeWandbLogger(WandbLogger):
    """A WandbLogger that disables itself at the first exception, instead of raising it.

    If the caller has an active W&B run, it logs there, and neither advances nor finishes that run.
    """

    def __init__(self, settings: WandbConfig, directory: Path, run_id: str, job_type: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self.settings, self.run_directory, self.job_type = settings, directory.resolve(), job_type
        super().__init__(project=settings.project, save_dir=self.run_directory, id=run_id)
        self.mode = os.getenv("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode
        self.is_enabled = self.mode != "disabled"
        self.run: Any = None
        self.is_external_run = False
        self.config: dict[str, Any] = {}
        self.sweep_keys: list[str] = []  # the config keys that a sweep has set

    @property
    def experiment(self) -> Any:
        """The W&B run. It is None before the first log call, and on every rank except rank 0."""
        return self.run

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # W&B's client and service raise arbitrary exception types
            self.is_enabled = False
            log.warning("W&B failed and is disabled: %s", format_exception_message(error))

    def call_safely(self, action: Callable[[Any], object]) -> None:
        """Call `action` with the W&B run, which starts on the first call."""
        if not self.is_enabled:
            return
        with self._disable_on_error():
            self.run = self.run or self._start_run()
            if self.run.offline:
                action(self.run)
            else:  # artifacts and tables block on the server, without a timeout of their own
                timeout = _get_timeout_seconds("WANDB_FINISH_TIMEOUT")
                _call_with_timeout(timeout, lambda: action(self.run))

    def log_safely(self, build_entries: Callable[[], Mapping[str, Any]], commit: bool) -> None:
        """Log the result of `build_entries`, which runs outside the server timeout."""
        self.call_safely(lambda run: None)  # media objects look up the active run
        if self.is_enabled:
            with self._disable_on_error():
                entries, commit = dict(build_entries()), commit and not self.is_external_run
                self.call_safely(lambda run: run.log(entries, commit=commit))

    def _start_run(self) -> Any:
        import wandb

        self.is_external_run = wandb.run is not None
        run = wandb.run or self._initialize_run()
        if not self.is_external_run:
            run.define_metric(STEP_KEY)
            run.define_metric("*", step_metric=STEP_KEY, step_sync=True)
        run.define_metric("live/*", step_metric="live/images")
        return run

    def _initialize_run(self) -> Any:
        """Create the directory's W&B run, or append a segment to it."""
        import wandb

        path = self.run_directory / WANDB_RUN_FILE
        stored = read_json(path) if path.exists() else {}
        options = self._build_init_options(stored)
        mode: Any = self.mode
        if mode == "auto":
            # Segments must be uploaded in order, or an older summary would overwrite a newer one.
            is_pending = stored and _has_unsynced_segments(Path(options["dir"]), stored["id"])
            mode = "online" if not is_pending and _is_logged_in() else "offline"
        try:
            run = wandb.init(**options, mode=mode)
        except wandb.Error as error:
            if mode == "offline":
                raise
            log.warning("W&B is unreachable and logs offline: %s", format_exception_message(error))
            wandb.teardown()  # releases the run id of the failed attempt
            run = wandb.init(**options, mode="offline")
        sweep_keys = list(run.config.keys()) if run.settings.sweep_id else []
        self.sweep_keys = stored.get("swept", sweep_keys)
        identifiers = {"id": run.id, "project": run.project, "entity": run.entity or None}
        write_json(path, {**identifiers, "name": run.name, "swept": self.sweep_keys})
        return run

    def _build_init_options(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `wandb.init`: from `settings`, `stored` or the environment."""
        import wandb

        def resolve_option(name: str, variable: str, default: object) -> Any:
            requested = None if stored.get("swept") else getattr(self.settings, name, None)
            return requested or stored.get(name) or os.environ.get(variable) or default

        return {
            "id": resolve_option("id", "WANDB_RUN_ID", self.version),
            "project": resolve_option("project", "WANDB_PROJECT", "sparsegan"),
            "entity": resolve_option("entity", "WANDB_ENTITY", None),
            "name": resolve_option("name", "WANDB_NAME", self.run_directory.name),
            "job_type": resolve_option("job_type", "WANDB_JOB_TYPE", self.job_type),
            "dir": resolve_option("dir", "WANDB_DIR", self.run_directory),
            "group": self.settings.group,
            "tags": self.settings.tags,
            "resume": "allow",  # offline, it makes a sync append to the history
            "settings": wandb.Settings(
                silent=True,
                console="off",
                init_timeout=_get_timeout_seconds("WANDB_INIT_TIMEOUT"),
                finish_timeout=_get_timeout_seconds("WANDB_FINISH_TIMEOUT"),
                finish_timeout_raises=True,
            ),
        }

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        def append_metrics(run: Any) -> None:
            if self.is_external_run:  # advancing the step would drop the caller's next entries
                run.log(dict(metrics), commit=False)
            else:
                run.log({**metrics} if step is None else {**metrics, STEP_KEY: step})

        self.call_safely(append_metrics)

    def log_hyperparams(self, params: Any) -> None:
        """In a sweep or an external run, keys may collide, so all are nested under `sparsegan`."""

        def update_config(run: Any) -> None:
            self.config |= params
            entries = {"sparsegan": self.config} if self.is_external_run or self.sweep_keys else {}
            if not self.is_external_run:
                entries |= {key: x for key, x in params.items() if key not in self.sweep_keys}
            run.config.update(entries, allow_val_change=True)

        self.call_safely(update_config)

    def add_summary(self, summary: Mapping[str, Any]) -> None:
        self.call_safely(lambda run: run.summary.update(summary))

    def close(self, summary: Mapping[str, Any] | None = None) -> None:
        """Finish the run. Without a `summary`, its exit code marks it as interrupted."""
        if summary:
            self.add_summary(summary)
        run, self.run = self.run, None
        self.is_enabled = False
        if run is None or self.is_external_run:
            return
        directory = Path(run.dir).parent
        sync_command = f"wandb sync {shlex.quote(str(directory.parent))}"
        status = f"offline; to upload, run: {sync_command}" if run.offline else run.url
        try:
            # `finish_timeout` limits the upload. This timeout covers a hung service process.
            timeout = _get_timeout_seconds("WANDB_FINISH_TIMEOUT") + 10
            _call_with_timeout(timeout, lambda: run.finish(exit_code=0 if summary else 1))
        except Exception as error:
            reason = format_exception_message(error)
            sync_command = f"wandb sync --include-online {shlex.quote(str(directory))}"
            status = f"the upload is incomplete ({reason}). To upload, run: {sync_command}"
            if isinstance(error, ConnectionError):
                import wandb

                # `scancel` has killed the service, and W&B's exit handler would print a traceback.
                with suppress(ConnectionError):
                    wandb.teardown()
        log.info("W&B: %s", status)


def _get_timeout_seconds(variable: str) -> float:
    return float(os.environ.get(variable) or 0) or DEFAULT_TIMEOUTS[variable]


def _call_with_timeout(seconds: float, action: Callable[[], object]) -> None:
    """Run `action` in a daemon thread, which is abandoned on TimeoutError."""
    future: Future[object] = Future()

    def run_action() -> None:
        try:
            future.set_result(action())
        except Exception as error:  # re-raised in the calling thread
            future.set_exception(error)

    thread = threading.Thread(target=run_action, daemon=True)
    thread.start()
    thread.join(seconds)
    if not future.done():
        raise TimeoutError(f"no response in {seconds:g} s")
    future.result()


def _is_logged_in() -> bool:
    import wandb

    settings = wandb.setup().settings
    # Unless it is silent, `login` requests the user's name from the server.
    was_silent, settings.silent = settings.silent, True
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        settings.silent = was_silent


def _has_unsynced_segments(directory: Path, run_id: str) -> bool:
    segments = directory.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    return any(not path.with_suffix(".wandb.synced").exists() for path in segments)
