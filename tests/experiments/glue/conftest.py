"""A tiny ALBERT and a tiny GLUE, both made here from sentences of our own."""

import io

import keras
import pytest
from helpers.sentences import SENTENCES, is_animal

from keras_clipada.experiments._cli import main


@pytest.fixture(scope="session")
def sentencepiece_model():
    spm = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter([s.lower() for s in SENTENCES] + ['" no " , 3.5 x']),
        model_writer=model,
        vocab_size=70,
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=0,
        unk_id=1,
        bos_id=-1,
        eos_id=-1,
        control_symbols=["[CLS]", "[SEP]", "[MASK]"],
        user_defined_symbols=["\u258112,", "5,"],
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture(scope="session")
def preset(sentencepiece_model, tmp_path_factory):
    from keras_hub import models

    folder = str(tmp_path_factory.mktemp("albert"))
    keras.utils.set_random_seed(0)
    tokenizer = models.AlbertTokenizer(sentencepiece_model)
    tokenizer.save_to_preset(folder)
    models.AlbertBackbone(
        tokenizer.vocabulary_size(),
        num_layers=1,
        num_heads=2,
        embedding_dim=8,
        hidden_dim=16,
        intermediate_dim=16,
        max_sequence_length=128,
    ).save_to_preset(folder)
    return folder


@pytest.fixture(scope="session")
def glue(tmp_path_factory):
    """In both tasks, the class is whether the subject is an animal."""
    root = tmp_path_factory.mktemp("glue")
    cola = [f"own\t{int(is_animal(s))}\t\t{s}" for s in SENTENCES]
    rte = ["index\tsentence1\tsentence2\tlabel"] + [
        f"{i}\t{s}\tThe cat sees.\t{'not_' * (is_animal(s))}entailment"
        for i, s in enumerate(SENTENCES)
    ]
    for task, lines in (("CoLA", cola), ("RTE", rte)):
        (root / task).mkdir()
        (root / task / "train.tsv").write_text("\n".join(lines[:-3]) + "\n")
        (root / task / "dev.tsv").write_text("\n".join(lines[:37]))
    return root


@pytest.fixture
def finetune(preset, glue, tmp_path):
    def run(task, *flags):
        places = ["--preset", preset, "--data-dir", str(glue), "--out", str(tmp_path)]
        return main(["finetune", task, *places, "--max-length", "12", *flags])

    return run
