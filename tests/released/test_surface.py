"""Programs written against a release keep working. If this fails, change the code, not the list."""

from pathlib import Path

from .surface import facts


def test_every_released_name_flag_route_and_code_is_still_there(tiny_model):
    released = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert sorted(released - facts(tiny_model)) == []


async def test_the_pipeline_is_there_for_old_callers(scripted, triton):
    pipeline = scripted.pipeline
    assert pipeline.read({"prompt": "Hi"}, {"max_tokens": 7}).max_tokens == 7
    assert pipeline.settings is scripted.settings
    assert pipeline.model.name == scripted.settings.model
    assert pipeline.planner.tokenizer is pipeline.planner.prompts.chat.tokenizer
    assert pipeline.planner.engine.limits.context_length == 4096
    assert (pipeline.supervisor.instance.url, pipeline.supervisor.restarts) == (triton.url, 0)
    assert (pipeline.gate.admitted, pipeline.gate.running) == (0, 0)


def test_a_copy_of_the_released_predictor_finds_its_imports():
    from cog_llm.api.cog_predictor import predict, start_model
    from cog_llm.api.cog_streaming import send_chunks_as_they_come
    from cog_llm.config import Settings
    from cog_llm.text.templates import format_prompt

    assert all(map(callable, [predict, start_model, send_chunks_as_they_come, Settings]))
    assert format_prompt("a", "{system_prompt}{prompt}", "b") == "ba"
