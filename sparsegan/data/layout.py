"""The layout options together with the task, which decides how the readers treat labels."""

from dataclasses import dataclass, fields
from pathlib import Path

from sparsegan.config import Layout, Task
from sparsegan.utils.errors import ConfigError

NO_LABELS = "none"  # as the value of --label_column
CLASS_TASKS = (Task.CLASSIFICATION, Task.CUSTOM)  # have one class label per image
VECTOR_TASKS = (Task.MULTI_LABEL, Task.REGRESSION)  # read their annotations from label columns


@dataclass(kw_only=True)
class TaskLayout(Layout):
    """A `Layout` for the task `task`, whose annotations at `annotation_path` are not images."""

    task: Task = Task.CLASSIFICATION
    annotation_path: Path | None = None


def add_task(layout: Layout, task: Task, annotations: str | None = None) -> TaskLayout:
    """Return `layout` for `task`. A task that has no label columns ignores any in the data."""
    values = {field.name: getattr(layout, field.name) for field in fields(Layout)}
    if task not in (*CLASS_TASKS, *VECTOR_TASKS):
        if (layout.label_column or NO_LABELS).lower() != NO_LABELS:
            raise ConfigError(f"The task {task} takes --annotations, not --label_column.")
        values["label_column"] = NO_LABELS
    path = Path(annotations).expanduser().resolve() if annotations else None
    return TaskLayout(**values, task=task, annotation_path=path)


def get_task(layout: Layout) -> Task:
    return layout.task if isinstance(layout, TaskLayout) else Task.CLASSIFICATION
