"""The commands `serve` and `dashboard`."""

import logging
import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from tipguard.cli.options import Basins, Dtype, ModelArgument, PolicyFile, Strength, command, load_quietly
from tipguard_server.settings import Settings

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
Host = Annotated[str, typer.Option(help="Any but a loopback address needs an API key.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="TIPGUARD_API_KEY", help="Required of every call but /healthz.")
]


@command(app, "serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000 --log events.jsonl")
def serve(
    model: ModelArgument,
    port: Port = Settings.port,
    host: Host = Settings.host,
    api_key: ApiKey = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model. By default MODEL.")] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="By default float32 on a CPU, and the model's own on a GPU.")
    ] = None,
    policy: PolicyFile = None,
    mode: Annotated[
        Literal["steer", "watch"], typer.Option(help="Steer follows the policy. Watch changes no reply.")
    ] = Settings.mode,
    strength: Strength = Settings.strength,
    basins: Basins = None,
    hold_back: Annotated[
        int | None,
        typer.Option(
            min=0, help="Tokens that a streamed reply trails the model by, in place of the forecast's."
        ),
    ] = Settings.hold_back,
    fallback: Annotated[str | None, typer.Option(help="In place of the policy's fallbacks.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Append the event log here.")] = None,
    record_text: Annotated[
        bool, typer.Option("--record-text", help="Keep prompts and replies in the log and the dashboard.")
    ] = False,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="The largest request.")
    ] = Settings.max_body_bytes,
    max_prompt_tokens: Annotated[
        int, typer.Option(min=1, help="The longest prompt.")
    ] = Settings.max_prompt_tokens,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = Settings.max_new_tokens,
    max_batch: Annotated[
        int, typer.Option(min=1, help="Replies that are written at once.")
    ] = Settings.max_batch,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Replies that may wait; the next gets 429.")
    ] = Settings.max_queue,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="The size of the key-value cache, which all replies share.")
    ] = Settings.cache_tokens,
    grace_seconds: Annotated[
        int, typer.Option(min=1, help="For replies to finish after SIGTERM.")
    ] = Settings.grace_seconds,
) -> None:
    """Serve a guarded model through OpenAI's API, with Prometheus metrics and a dashboard."""
    from tipguard_server.server import Server

    server = Server(
        Settings(
            name=name or model,
            host=host,
            port=port,
            api_key=api_key,
            mode=mode,
            strength=strength,
            policy=policy,
            basins=basins or (),
            hold_back=hold_back,
            fallback=fallback,
            log=log,
            record_text=record_text,
            max_body_bytes=max_body_bytes,
            max_prompt_tokens=max_prompt_tokens,
            max_new_tokens=max_new_tokens,
            max_batch=max_batch,
            max_queue=max_queue,
            cache_tokens=cache_tokens,
            grace_seconds=grace_seconds,
        )
    )

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tipguard").setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.on_signal)
    server.run(lambda: load_quietly(model, dtype))


@command(app, "dashboard events.jsonl")
def dashboard(
    logs: Annotated[list[Path], typer.Argument(help="Event logs. Their rotated files are read too.")],
    port: Port = Settings.port + 1,
    host: Host = Settings.host,
    api_key: ApiKey = None,
) -> None:
    """Find, read and mark the replies in event logs, in a browser. It needs no model."""
    from tipguard_server.server import Viewer

    viewer = Viewer(Settings("", host, port, api_key, grace_seconds=1), logs)
    print(f"The dashboard is at {viewer.url}/", flush=True)
    viewer.run()
