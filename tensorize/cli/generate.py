"""The command that makes text with a language model."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Argument, Option

from tensorize.cli import flags
from tensorize.cli.output import Result, result_stream
from tensorize.report.text import visible
from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.support.text import decoded

if TYPE_CHECKING:
    from tensorize.decoding.sequence import Generation


@flags.with_options
def generate(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="An exporter's folder, an ONNX file in it, or an artifact."),
    ],
    prompt: Annotated[
        str | None,
        Option(metavar="TEXT", help="What to continue. Default: a chat, or the text on stdin."),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Give the prompt as a message, by the chat template.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A chat's system message.")] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Default: until a stop token, or the context's end.")
    ] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="Default: 0, or 1 with --top-k or --top-p.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw from the K likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Draw from the likeliest that add up to P.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes the draws repeatable.")] = None,
    context: Annotated[
        int | None, Option(metavar="N", help="The most tokens to hold. Default: the model's limit.")
    ] = None,
    target: Annotated[str | None, flags.TARGET_OPTION] = None,
    db: flags.Database = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
    **options: Unpack[flags.Options],
) -> Result:
    """Continue a text with a language model, or chat with it."""
    from tensorize import api
    from tensorize.decoding.sampling import Sampler, check_count

    sampling: dict[str, Any] = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
    }
    Sampler(**sampling)  # a wrong flag should not wait for the compiler
    check_count("--max-tokens", max_tokens, 0)
    sampling["max_tokens"] = max_tokens
    is_live = prompt is None and sys.stdin is not None and sys.stdin.isatty()
    if is_live and json:
        raise TensorizeError("--json needs a text to continue. Add --prompt.")
    text = prompt if prompt is not None or is_live else _piped_text()
    decoder = api.decoder(model, target, db=db, threads=threads, context=context, **options)
    if text is None:
        talk = decoder.chat(system)
        for line in _typed_lines():
            try:
                _stream(talk.reply(line, **sampling), end="\n")
            except TensorizeError as error:  # a shorter message may still fit
                print(f"error: {visible(str(error))}", file=sys.stderr)
        return Result({}, "")
    speak = decoder.chat(system).reply if chat or system is not None else decoder.generate
    made = speak(text, **sampling)
    _stream(made, is_shown=not json)
    names = "text tokens prompt_tokens prompt_tokens_per_s tokens_per_s stopped_by"
    data = {name: getattr(made, name) for name in names.split()}
    if (evidence := decoder.model.evidence) != "hardware":  # an emulator's times mean nothing
        data |= {"prompt_tokens_per_s": None, "tokens_per_s": None}
    return Result(data | {"evidence": evidence, "target": decoder.model.target}, "")


def _piped_text() -> str:
    try:
        return decoded(sys.stdin.buffer.read()) if sys.stdin else ""
    except UnicodeError:
        raise TensorizeError("The text on stdin is not Unicode. Give it in UTF-8.") from None


def _typed_lines() -> Iterator[str]:
    print("Type a message, and Enter. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _stream(made: "Generation", is_shown: bool = True, end: str = "") -> None:
    stream = result_stream.get()
    for piece in made:
        if is_shown:  # a model must not be able to steer the terminal
            stream.write(visible(piece, keep="\n\t") if stream.isatty() else piece)
            stream.flush()
    print(end=end, file=stream, flush=True)
    if made.stopped_by == "context":
        notes.warn("The text ends here because the context is full.")
