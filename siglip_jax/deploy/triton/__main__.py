"""Start NVIDIA Triton on a model repository. Options not listed here go to tritonserver."""

import argparse
import os
import sys
from pathlib import Path

from siglip_jax.deploy.triton.installation import server_command
from siglip_jax.errors import UserError

PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m siglip_jax.deploy.triton",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("repository", type=Path, help="from `siglip export --format triton`")
    parser.add_argument("--venv", type=Path, default=".venv-triton", help="with nvidia-pytriton")
    parser.add_argument("--address", default="127.0.0.1", help="on which to listen")
    for protocol, port in PORTS.items():
        parser.add_argument(f"--{protocol}-port", type=int, default=port, metavar="N", help="port")
    args, others = parser.parse_known_args()
    ports = {protocol: getattr(args, f"{protocol}_port") for protocol in PORTS}
    try:
        command, environment = server_command(args.venv, args.repository, args.address, ports)
        os.execve(command[0], command + others, environment)
    except (UserError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
