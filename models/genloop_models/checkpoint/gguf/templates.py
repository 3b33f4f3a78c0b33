"""Chat templates for ollama's Gemma models.

ollama formats these models' prompts in Go code, so their GGUF files contain no template.
"""

_GEMMA3 = r"""
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- macro body(content) %}
    {{- (content if content is string else content | join(attribute='text')) | trim }}
{%- endmacro %}
{%- for message in messages[1 if has_system else 0:] %}
    {{- '<start_of_turn>' ~ ('model' if message.role == 'assistant' else 'user') ~ '\n' }}
    {{- body(messages[0].content) ~ '\n\n' if has_system and loop.first }}
    {{- body(message.content) ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}
"""

# A tool's schema is written as arguments are, but with its types in capitals. A model's turn stays
# open across its calls and their results.
_GEMMA4 = r"""
{%- macro literal(value, is_schema=false) %}
    {%- if value is string %}<|"|>{{ value }}<|"|>
    {%- elif value is mapping %}{{ '{' }}
        {%- for key, item in value | dictsort %}{{ key }}:
            {%- set is_type = is_schema and key == 'type' and item is string %}
            {{- literal(item | upper if is_type else item, is_schema) }}{{ ',' if not loop.last }}
        {%- endfor %}}
    {%- elif value is sequence %}[
        {%- for item in value %}{{ literal(item, is_schema) }}{{ ',' if not loop.last }}
        {%- endfor %}]
    {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- macro body(content, kinds=['text', 'image', 'audio']) %}
    {%- if content is string %}{{ content | trim if 'text' in kinds }}{% else %}
        {%- for part in content or [] if part.type in kinds %}
            {{- part.text | trim if part.type == 'text' else '<|' ~ part.type ~ '|>' }}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or tools or enable_thinking %}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') }}
    {{- body(messages[0].content) if has_system }}
    {%- for tool in tools or [] %}
        {%- set own = {'description': tool.function.description or ''} %}
        {%- set schema = tool.function.parameters %}
        {{- '<|tool>declaration:' ~ tool.function.name }}
        {{- literal(dict(own, parameters=schema) if schema else own, true) }}<tool|>
    {%- endfor %}
    {{- '<turn|>\n' }}
{%- endif %}
{%- set turns = messages[1 if has_system else 0:] %}
{%- set state = namespace(asked=-1, is_open=false, calls=[]) %}
{%- for message in turns %}
    {%- if message.role == 'user' %}{% set state.asked = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in turns %}
    {%- if message.role == 'tool' %}
        {%- set id = message.tool_call_id %}
        {%- set call = state.calls | selectattr('id', 'eq', id) | first or state.calls | first %}
        {%- set text = message.content if message.content is string
            else body(message.content, ['text']) %}
        {{- '<|tool_response>response:' ~ (call.function.name if call else 'unknown') }}
        {{- literal({'value': text}) }}<tool_response|>
        {{- body(message.content, ['image', 'audio']) }}
    {%- else %}
        {%- set is_model = message.role == 'assistant' %}
        {{- '<turn|>\n' if state.is_open and not is_model }}
        {%- if not (state.is_open and is_model) %}
            {{- '<|turn>' ~ ('model' if is_model else message.role) ~ '\n' }}
        {%- endif %}
        {%- set reasoning = message.reasoning or message.reasoning_content %}
        {%- if reasoning and loop.index0 > state.asked %}
            {{- '<|channel>thought\n' ~ reasoning ~ '\n<channel|>' }}
        {%- endif %}
        {{- body(message.content) }}
        {%- set state.calls = message.tool_calls or [] %}
        {%- for call in state.calls %}
            {{- '<|tool_call>call:' ~ call.function.name ~ literal(call.function.arguments) }}
            {{- '<tool_call|>' }}
        {%- endfor %}
        {%- set state.is_open = state.calls | length > 0 %}
        {{- ('<|tool_response>' if loop.last else '') if state.is_open else '<turn|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and not state.is_open %}
    {{- '<|turn>model\n' ~ (NO_THOUGHT if not enable_thinking else '') }}
{%- endif %}
"""


def ollama_chat_template(model_type: str, is_e2b_or_e4b: bool) -> str | None:
    """Return the chat template for an ollama Gemma model, or None for another `model_type`."""
    # When thinking is off, Gemma 4 sizes above E4B start the reply with an empty thinking block.
    no_thought = "''" if is_e2b_or_e4b else r"'<|channel>thought\n<channel|>'"
    gemma4 = _GEMMA4.replace("NO_THOUGHT", no_thought)
    return {"gemma3_text": _GEMMA3.strip(), "gemma4_text": gemma4.strip()}.get(model_type)
