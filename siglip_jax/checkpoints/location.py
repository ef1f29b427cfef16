"""Where a checkpoint's files are: in a folder, or on the Hugging Face Hub."""

from dataclasses import dataclass

from siglip_jax.errors import Outage, UserError
from siglip_jax.storage import Path, PathLike


@dataclass(frozen=True)
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, *names: str) -> Path | None:
        """The first of `names` that exists."""
        return next((self.path / name for name in names if (self.path / name).exists()), None)


@dataclass(frozen=True)
class HubRepository:
    name: str

    def __str__(self) -> str:
        return self.name

    def find(self, *names: str) -> Path | None:
        """The first of `names` in the cache or, only if none is, the first on the Hub."""
        import huggingface_hub as hub
        from huggingface_hub.errors import HFValidationError

        try:
            for name in names:
                if isinstance(cached := hub.try_to_load_from_cache(self.name, name), str):
                    return Path(cached)
            # Asking for each in turn would fail on mirrors, whose 404 does not say what is missing.
            present = hub.list_repo_files(self.name)
            for name in names:
                if name in present:
                    return Path(hub.hf_hub_download(self.name, name))
        except HFValidationError:
            raise UserError(f"{self}: no such file or folder") from None
        except Exception as error:  # a broken download raises the HTTP library's own types
            reason = getattr(error, "strerror", None) or type(error).__name__
            if _passes(error):
                raise Outage(f"Hugging Face cannot give {self} now ({reason})") from error
            raise UserError(
                f"{self} is no file or folder, and could not be fetched from Hugging Face "
                f"({reason}); check the name, the network and `hf auth login`"
            ) from error
        return None


def _passes(error: BaseException) -> bool:
    """The Hub was reached, and then failed. By name, since its HTTP library varies by release."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    broke_off = kinds & {"ReadError", "WriteError", "ReadTimeout", "RemoteProtocolError"}
    below = error.__cause__ is not None and _passes(error.__cause__)
    return status == 429 or status >= 500 or bool(broke_off) or below


Location = Folder | HubRepository


def locate(name: PathLike) -> Location:
    return Folder(Path(name)) if Path(name).exists() else HubRepository(str(name))


def required(location: Location, name: str) -> Path:
    if (path := location.find(name)) is None:
        raise UserError(f"{location} lacks {name}; copy or download it again")
    return path
