"""What the Responses and Messages APIs make of the requests that coding agents send."""

from stoker.frontends.anthropic.request import CountBody
from stoker.frontends.openai.responses_api.request import ResponsesBody

USER = {"role": "user", "content": "Hi"}


def test_claude_codes_billing_line_stays_out_of_the_prompt():
    texts = ["x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief."]
    body = CountBody(system=[{"type": "text", "text": text} for text in texts], messages=[USER])
    assert body.to_prompt().messages == [{"role": "system", "content": "Be brief."}, USER]


def test_leading_developer_messages_are_joined_without_instructions():
    leading = [{"role": "developer", "content": text} for text in "ab"]
    (prompt,) = ResponsesBody(input=[*leading, USER]).to_request().prompts
    assert prompt.messages == [{"role": "developer", "content": "a\n\nb"}, USER]
