"""Questions with known answers: reading them from files, and a built-in set."""

from faultscope.tasks.items import ChoiceTask, PromptTask, Task, TaskSet
from faultscope.tasks.reading import DEFAULT, load_tasks, optional_tasks

__all__ = ["DEFAULT", "ChoiceTask", "PromptTask", "Task", "TaskSet", "load_tasks", "optional_tasks"]
