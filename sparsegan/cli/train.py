"""`sparsegan train`."""

import shlex

from sparsegan.api.fitting import train
from sparsegan.cli.job_parser import parse_job_arguments
from sparsegan.reporting.console import print_training_summary


def main(arguments: list[str]) -> None:
    keywords = parse_job_arguments("train", arguments).to_keywords()
    result = train(**keywords, command=shlex.join(["sparsegan", "train", *arguments]))
    print_training_summary(result.summary)
