"""A retrieval app in LangChain, whose three models share one simulated card."""

import json

import cohere
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from servers import ROOT, serving

POOLING = json.loads((ROOT / "tests/references/pooling.json").read_text())
SMOLLM2 = json.loads((ROOT / "tests/references/smollm2.json").read_text())
POOLERS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
NOTES = [
    "The harbour cat is called Biscuit.",
    "The harbour opens at six in the morning.",
    "Bread needs flour, water and salt.",
    "Most cats sleep for half of the day.",
]


def test_one_server_embeds_reranks_and_answers(tmp_path):
    tables = [
        f'[[models]]\nname = "{name}"\nmodel = "{model}"\n'
        f'revision = "{POOLING[model]["revision"]}"\n'
        for name, model in POOLERS.items()
    ]
    (tmp_path / "models.toml").write_text("".join(tables))
    flags = ["--model-name=chat", f"--revision={SMOLLM2['revision']}", "--models=models.toml"]
    with serving(tmp_path, SMOLLM2["model"], *flags, "--device=sim:2GiB", "--dtype=f32") as server:
        url = f"http://{server.http_addr}"
        connection = {"base_url": f"{url}/v1", "api_key": "unused"}
        embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **connection)
        store = InMemoryVectorStore.from_texts(NOTES, embeddings)
        reranker = CohereRerank(
            model="rerank", top_n=1, client=cohere.ClientV2("unused", base_url=url)
        )
        retriever = ContextualCompressionRetriever(
            base_compressor=reranker, base_retriever=store.as_retriever(search_kwargs={"k": 3})
        )
        chain = (
            {
                "note": retriever | (lambda documents: documents[0].page_content),
                "question": RunnablePassthrough(),
            }
            | ChatPromptTemplate.from_template("{note}\n{question}")
            | ChatOpenAI(model="chat", temperature=0, max_completion_tokens=14, **connection)
            | StrOutputParser()
        )
        assert "Biscuit" in chain.invoke("What is the harbour cat called?")

        [worker] = server.status()["workers"]
        assert [(model["state"], model["loads"]) for model in worker["models"]] == [
            ("loaded", 1)
        ] * 3
        assert worker["memory"]["peak_bytes"] <= worker["memory"]["limit_bytes"]
