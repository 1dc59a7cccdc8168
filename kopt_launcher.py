"""The `kopt` command's entry point. It is outside the package so that it can run before it."""

import os


def main() -> None:
    os.environ["KOPT_LAZY_IMPORT"] = "1"
    from kopt.experiments import cli

    cli.main()
