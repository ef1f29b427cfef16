"""`python -m siglip_jax` is the `siglip` command."""

from siglip_jax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
