"""The same agent in each framework, as that framework's manual would write it."""


def pydantic_ai(url, tools=(), output=None, model="fake", **settings):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    chat = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key="none"))
    return Agent(chat, tools=tools, output_type=output or str, model_settings=settings)


def openai_agents(url, tools=(), output=None, model="fake", **settings):
    from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, function_tool
    from openai import AsyncOpenAI

    return Agent(
        name="Support desk",
        model=OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url, api_key="none")),
        tools=[function_tool(each) for each in tools],
        output_type=output,
        model_settings=ModelSettings(**settings),
    )


def langgraph(url, tools=(), output=None, model="fake", **settings):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, base_url=url, api_key="none", **settings)
    return create_agent(chat, tools=list(tools), response_format=output)


NEEDS = {pydantic_ai: "pydantic_ai", openai_agents: "agents", langgraph: "langchain_openai"}
