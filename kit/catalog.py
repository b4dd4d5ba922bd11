"""The parts of the kit, with the most valuable first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    name: str
    # A module in kit.parts. Only the part's own process imports it, because PyTorch is slow to
    # import.
    module: str
    arguments: tuple[str, ...] = ()

    def matches(self, word: str) -> bool:
        """A word names one part, or every part whose name goes on from it after a hyphen."""
        return self.name == word or self.name.startswith(f"{word}-")


PARTS = [
    Part("doctor", "doctor"),
    Part("sanitizer-memcheck", "sanitizer", ("memcheck",)),
    Part("sanitizer-racecheck", "sanitizer", ("racecheck",)),
    Part("logits-architectures", "logits_architectures"),
    Part("logits-encodings", "logits_encodings"),
    Part("logits-dense", "logits_families", ("dense",)),
    Part("logits-experts", "logits_families", ("experts",)),
    Part("memory-limit", "memory_limit"),
    Part("memory-neighbour", "memory_neighbour"),
    Part("memory-moves", "memory_moves"),
    Part("memory-7b-gptq", "memory_7b_gptq"),
    Part("memory-13b-llava", "memory_13b_llava"),
    Part("speed-16bit", "speed", ("16bit",)),
    Part("speed-gptq4", "speed", ("gptq4",)),
    Part("speed-gptq8", "speed", ("gptq8",)),
    Part("transformers-short", "speed_transformers", ("prompt", "short")),
    Part("transformers-batch", "speed_transformers", ("batch",)),
    Part("transformers-long", "speed_transformers", ("long",)),
    Part("speed-int4", "speed", ("int4",)),
    Part("speed-int8", "speed", ("int8",)),
]
