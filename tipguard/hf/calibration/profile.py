"""Finding a policy's basins for a model: in memory, else on disk, else by calibrating."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from filelock import FileLock

from tipguard.basins.base import AnyBasin, BaseBasin
from tipguard.control.policy import Policy
from tipguard.control.replies import Replies
from tipguard.errors import TipGuardError
from tipguard.hf.basin import fit_file
from tipguard.hf.calibration.calibrating import calibrate, examine
from tipguard.hf.calibration.lab import ModelLab
from tipguard.hf.forward.tap import attach
from tipguard.hf.loading import Model, Tokenizer, load_tokenizer
from tipguard.model.fingerprint import Fingerprint
from tipguard.model.vocabulary import Vocabulary
from tipguard.store.catalogue import Calibration, ExampleFile, Recipe, folder_of, store, stored
from tipguard.store.matching import fitted_elsewhere

REMEMBERED = 8  # profiles kept in memory for one model, which may switch between adapters

logger = logging.getLogger("tipguard")


def calibrations(
    lab: ModelLab, fingerprint: Fingerprint, recipes: Sequence[Recipe], root: Path, must_store: bool = False
) -> dict[Recipe, Calibration]:
    """Each recipe's calibration under `root`, made now if need be."""
    shape = fingerprint.states.shape[1], int(fingerprint.tokens[0])
    folders = {recipe: folder_of(recipe, root, *shape) for recipe in recipes}
    found: dict[Recipe, Calibration] = {}

    def missing() -> list[Recipe]:
        for recipe in (recipe for recipe in recipes if recipe not in found):
            matching = (
                one for one in stored(recipe, folders[recipe]) if one.fingerprint.matches(fingerprint)
            )
            if calibration := next(matching, None):
                found[recipe] = calibration
        return [recipe for recipe in recipes if recipe not in found]

    with ExitStack() as held:
        if shared := next((folder.parent for one in missing() if (folder := folders[one])), None):
            try:
                shared.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(shared / "lock"))
            except OSError as error:
                if must_store:
                    message = f"Cannot write to {root}: {error.strerror}. Choose another folder."
                    raise TipGuardError(message) from error
        wanted = missing()  # another process may have made some while this one waited
        made: dict[Recipe, AnyBasin] = {
            one: fit_file(lab.model, lab.tokenizer, one) for one in wanted if isinstance(one, ExampleFile)
        }
        if kinds := [one for one in wanted if not isinstance(one, ExampleFile)]:
            made.update(zip(kinds, calibrate(lab, kinds, fingerprint.middle is not None), strict=True))
        for recipe, basin in made.items():
            found[recipe] = Calibration(fingerprint, basin)
            try:
                if folder := folders[recipe]:
                    found[recipe] = store(found[recipe], folder)
            except TipGuardError as error:
                if must_store:
                    raise
                logger.warning("TipGuard keeps its calibration in memory only. %s", error)
    return found


def calibrate_ahead(model: Model, tokenizer: Tokenizer, policy: Policy, root: Path) -> dict[str, Path]:
    """Store all that `policy` needs for the model under `root`, or raise. Returns each basin's file."""
    fingerprint, vocabulary = examine(model, tokenizer)
    recipes = [source for source in policy.sources if not isinstance(source, BaseBasin)]
    found = calibrations(ModelLab(model, tokenizer, vocabulary), fingerprint, recipes, root, must_store=True)
    return {recipe.name: one.path for recipe, one in found.items() if one.path}


def _revision(model: Model) -> int:
    """A cheap number that changes when weights are trained, loaded or moved, or an adapter is switched."""
    marks: list[object] = []
    for module in model.modules():
        own = vars(module)
        if "_disable_adapters" in own:
            marks.append(repr((own["_disable_adapters"], own.get("_active_adapter"), own.get("scaling"))))
        for weight in module._parameters.values():
            if weight is not None and not weight.is_meta:
                marks.append((id(weight), weight.dtype, 0 if weight.is_inference() else weight._version))
    return hash(tuple(marks))


@dataclass
class Profile:
    """What is known about one model. It lives on the model's tap, so that new guards start at once."""

    tokenizer: Tokenizer
    revision: int
    fingerprint: Fingerprint
    vocabulary: Vocabulary
    made: dict[Recipe, AnyBasin]
    placed: WeakKeyDictionary[AnyBasin, dict[torch.device, AnyBasin]] = field(
        default_factory=WeakKeyDictionary
    )

    def place(self, basin: AnyBasin, device: torch.device) -> AnyBasin:
        """The fit of `basin` that suits the model, on `device`. Another model's basin is refused."""
        if basin not in self.placed and basin.fingerprint and not basin.fingerprint.matches(self.fingerprint):
            raise fitted_elsewhere(basin)
        places = self.placed.setdefault(basin, {})
        if device not in places:
            fit = basin if self.fingerprint.middle is not None else basin.final_fit or basin
            places[device] = fit.to(device)
        return places[device]


@dataclass(frozen=True)
class Prepared:
    """A policy that is ready for a model."""

    model: Model
    profile: Profile
    policy: Policy
    basins: list[AnyBasin]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.profile.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return self.profile.vocabulary

    def replies(self, device: torch.device, ends: Sequence[int] = ()) -> Replies:
        rules = self.policy.rules([self.profile.place(basin, device) for basin in self.basins])
        return Replies(rules, self.vocabulary, self.policy.strength, ends)


def prepare(model: Model, tokenizer: Tokenizer | None, policy: Policy, root: Path) -> Prepared:
    """Tap the model, and calibrate what the policy names. With no tokenizer, load the model's own."""
    tap = attach(model)
    with tap.lock:
        profile: Profile | None = tap.profiles[-1] if tap.profiles else None
        if tokenizer is None:
            tokenizer = profile.tokenizer if profile else _own_tokenizer(model)
        revision = _revision(model)
        if profile is None or profile.tokenizer is not tokenizer or profile.revision != revision:
            fingerprint, vocabulary = examine(model, tokenizer)
            same = next((one for one in tap.profiles if one.fingerprint.matches(fingerprint)), None)
            # A calibration keeps the fingerprint that it was made with, so that small changes add up.
            kept, made = (same.fingerprint, same.made) if same else (fingerprint, {})
            profile = Profile(tokenizer, revision, kept, vocabulary, made)
            tap.profiles = [*(one for one in tap.profiles if one is not same), profile][-REMEMBERED:]
        for basin in (source for source in policy.sources if isinstance(source, BaseBasin)):
            profile.place(basin, torch.device("cpu"))
        recipes = [
            one for one in policy.sources if not isinstance(one, BaseBasin) and one not in profile.made
        ]
        if recipes:
            found = calibrations(
                ModelLab(model, tokenizer, profile.vocabulary), profile.fingerprint, recipes, root
            )
            profile.made |= {recipe: one.basin for recipe, one in found.items()}
        basins = [one if isinstance(one, BaseBasin) else profile.made[one] for one in policy.sources]
        return Prepared(model, profile, policy, basins)


def _own_tokenizer(model: Model) -> Tokenizer:
    if not model.name_or_path:
        raise TipGuardError(
            "This model was not loaded by name, so its tokenizer cannot be found. "
            "Pass both: TipGuard(model, tokenizer)."
        )
    return load_tokenizer(model.name_or_path)
