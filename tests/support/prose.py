"""Model-written sentences, and pages made of their words that every cleaning rule lets through."""

import random

_TEXTS = {
    "en": "the river rises early with heavy rain and farmers have to move their cattle toward higher fields that "
    "belong to neighbours of the village while children carry baskets along narrow paths before evening comes",
    "bn": "বর্ষায় নদীর পানি বাড়ে এবং কৃষকেরা মাঠ থেকে গরু নিয়ে একটি উঁচু জায়গায় আশ্রয় নেন তিনি বলেন শিশুরা ঝুড়ি বহন করে "
    "সন্ধ্যার আগে গ্রামের সরু রাস্তা দিয়ে বাড়ি ফেরা সহজ করা যায়",
}


def page(language, seed, lines=8):
    rng, words, stop = random.Random(seed), _TEXTS[language].split(), {"en": ".", "bn": "।"}[language]
    return "\n".join(" ".join(rng.sample(words, rng.randint(12, 20))) + stop for _ in range(lines))
