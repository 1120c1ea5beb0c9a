"""Build a config's token cache ahead of training, with no GPU, and show its lengths."""

import argparse

from hotspa_jax.cli.arguments import add_config
from hotspa_jax.config import load_config
from hotspa_jax.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--show", type=int, default=0, metavar="N", help="print the first N documents as trained, the targets marked"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.show < 0:
        raise InputError(f"--show: should be a count of documents, got {arguments.show}")
    config = load_config(arguments.config, arguments.overrides)
    from hotspa_jax.console import RunConsole
    from hotspa_jax.data.corpus import corpus_for
    from hotspa_jax.data.show import CLOSE, OPEN, shown_documents
    from hotspa_jax.data.tables import length_table, mixture_table
    from hotspa_jax.data.tokenizer import TokenizerFiles, tokenizer_name
    from hotspa_jax.tools.new_model import model_of, with_its_tokenizer

    console = RunConsole()
    model = model_of(config)
    config = with_its_tokenizer(config).for_context(model.context)
    corpus = corpus_for(config, model.vocab_size, console)
    held_out = corpus_for(config, model.vocab_size, console, held_out=True) if config.eval.files else None
    console.print(corpus.summary)
    if held_out:
        console.print(f"held out {held_out.summary}")
    if corpus.parts:
        console.print(mixture_table(corpus))
    buckets = () if corpus.columns else config.buckets  # a prompt's bucket depends on its completion
    console.print(length_table(corpus, [bucket.max_len for bucket in buckets]))
    if arguments.show:
        tokenizer = TokenizerFiles(tokenizer_name(config)).tokenizer
        console.print(f"{OPEN} and {CLOSE} enclose what the model is trained to predict.")
        for text in shown_documents(corpus, tokenizer, arguments.show):
            console.print(text)
