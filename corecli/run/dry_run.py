"""`--dry-run`: what would be started."""

import shlex
from collections.abc import Sequence

import yaml

from corecli.output import print_json, stdout
from corecli.run.plan import Plan
from corecli.run.supervise import worker_command, worker_environment
from corecli.workload.work import work_id


def print_plans(plans: Sequence[Plan], as_json: bool) -> None:
    for plan in plans:
        workload = plan.workload
        command, environment = worker_command(plan, "JOB_FILE"), worker_environment(plan)
        if as_json:
            print_json(
                {
                    "framework": plan.framework,
                    "workload": workload,
                    "work_id": work_id(plan.work),
                    "ranks": workload.devices,
                    "command": command,
                    "environment": environment,
                }
            )
            continue
        variables = [f"{name}={value}" for name, value in environment.items()]
        ranks = f"{workload.devices} rank{'s' * (workload.devices > 1)}"
        # All but the keys are comments, so that the output is itself a workload file.
        stdout.print(f"--- # {plan.label}, work {work_id(plan.work)}: {ranks} on {workload.device}")
        stdout.print(f"# {shlex.join([*variables, *command])}")
        stdout.print(yaml.safe_dump(workload.to_dict(), sort_keys=False, default_flow_style=None))
