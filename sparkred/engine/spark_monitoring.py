"""Name Spark jobs for the running command, and log the failures from which Spark recovers by itself."""

import logging
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self

from sparkred.engine.failures import SPARK_ERRORS
from sparkred.log_context import get_log_context

logger = logging.getLogger(__name__)

JOB_DESCRIPTION_KEY = "spark.job.description"
IDLE_EXECUTOR_REASON = "Executor killed by driver."  # Dynamic allocation has removed the executor.


class JobLabel(NamedTuple):
    """The label of the Spark jobs of one action.

    Attributes:
        title: The progress title.
        description: The command, state, phase and title, for Spark's UI.
        tag: A unique job tag. Unlike a job group, it does not replace a setting of the caller.
    """

    title: str
    description: str
    tag: str

    @classmethod
    def from_title(cls, title: str) -> Self:
        """Create the label for an action called `title` in the current phase."""
        context = get_log_context()
        phase = f" ({context.phase})" if context.phase else ""
        return cls(title, f"{context.format_name()}{phase}: {title}", f"sparkred-{uuid.uuid4().hex}")

    def run_action[Result](self, session: Any, action: Callable[[], Result]) -> Result:
        """Call `action` with this label on its jobs, and then restore the previous settings of this thread."""
        with ExitStack() as cleanup:
            if ".connect." in type(session).__module__:  # Connect has only tags, which must not contain a comma.
                tag = self.description.replace(",", " ")
                session.addTag(tag)
                cleanup.callback(session.removeTag, tag)
            else:
                context = session.sparkContext
                previous_description = context.getLocalProperty(JOB_DESCRIPTION_KEY)
                cleanup.callback(context.setLocalProperty, JOB_DESCRIPTION_KEY, previous_description)
                context.setLocalProperty(JOB_DESCRIPTION_KEY, self.description)
                context.addJobTag(self.tag)
                cleanup.callback(context.removeJobTag, self.tag)
            return action()

    def list_job_ids(self, spark_context: Any) -> list[int]:
        """Return the ids of the jobs with this label that `spark_context` has recorded so far."""
        return list(spark_context._jsc.sc().statusTracker().getJobIdsForTag(self.tag))


class FailureMonitor:
    """Logs lost executors, and failed attempts of tasks and stages, as warnings. It needs a classic session.

    It reads the driver's status store, because PySpark's status tracker reports neither removed executors nor earlier
    attempts of a stage. That store is not a public API, so the monitor logs nothing where access to it is denied.
    """

    def __init__(self, spark_context: Any) -> None:
        self._spark_context = spark_context
        self._pending_labels: list[JobLabel] = []  # The store is updated asynchronously, so it may lag behind a job.
        self._executor_counts: tuple[int, int] | None = None
        self._removed_executor_ids: set[str] = set()
        self._status_store: Any = None
        with suppress(*SPARK_ERRORS):
            self._status_store = spark_context._jsc.sc().statusStore()
            self._find_removed_executors()  # Those of earlier commands are not reported.

    def log_new_failures(self, finished_label: JobLabel | None = None) -> None:
        """Log the failures that are new since the last call. `finished_label` is that of jobs that have just ended."""
        if self._status_store is None:
            return
        if finished_label:
            self._pending_labels.append(finished_label)
        with suppress(*SPARK_ERRORS):
            for executor in self._find_removed_executors():
                reason = executor.removeReason().get()
                if reason != IDLE_EXECUTOR_REASON:
                    logger.warning(
                        "Spark lost executor %s on %s, and recomputes its data if needed. Reason: %s",
                        executor.id(),
                        executor.hostPort(),
                        " ".join(reason.split()),
                        extra={"event": "executor_lost"},
                    )
            self._pending_labels = [label for label in self._pending_labels if not self._try_log_retries(label)]

    def log_remaining_failures(self) -> None:
        """Wait until the status store has recorded the end of all jobs, and log their failures."""
        if self._pending_labels:
            with suppress(*SPARK_ERRORS):
                self._spark_context._jsc.sc().listenerBus().waitUntilEmpty()
            self.log_new_failures()

    def _find_removed_executors(self) -> list[Any]:
        """Return the summaries of the executors that Spark has removed since the last call."""
        executors = self._status_store.executorList(False)
        counts = (executors.size(), self._status_store.executorList(True).size())  # all, and active
        if counts == self._executor_counts or counts[0] == counts[1]:  # avoids a call to the JVM for each executor
            return []
        self._executor_counts = counts
        removed_executors = {
            executor.id(): executor for executor in map(executors.apply, range(counts[0])) if not executor.isActive()
        }
        new_ids = sorted(removed_executors.keys() - self._removed_executor_ids)
        self._removed_executor_ids.update(new_ids)
        return [removed_executors[executor_id] for executor_id in new_ids]

    def _try_log_retries(self, label: JobLabel) -> bool:
        """Log the failed attempts in the jobs with `label`. Return False if the store has not recorded their end."""
        jobs = [self._status_store.job(job_id) for job_id in label.list_job_ids(self._spark_context)]
        if not jobs or any(job.completionTime().isEmpty() for job in jobs):
            return False
        for job in jobs:
            task_count = job.numFailedTasks()
            stage_count = job.numFailedStages()
            if (task_count or stage_count) and job.status().name() == "SUCCEEDED":  # Otherwise an error is raised.
                logger.warning(
                    "Spark job %d (%s) succeeded after retries. Failed attempts: %d of tasks, %d of stages.",
                    job.jobId(),
                    label.title,
                    task_count,
                    stage_count,
                    extra={"event": "retried", "failed_tasks": task_count, "failed_stages": stage_count},
                )
        return True
