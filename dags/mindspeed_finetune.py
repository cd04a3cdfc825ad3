"""Fine-tunes a Qwen or Llama model on Ascend NPUs with MindSpeed-LLM, and exports it for Hugging Face.

It needs Ascend NPUs and your image: set `image` to your build of MindSpeed-LLM 26.1.
The manual's support page says what has and has not run on an NPU.
"""

from airflow.sdk import DAG, Asset

from airflow_trainer_provider.pipelines import Site, finetune

POD = {"cpu": 8, "memory": "32Gi"}

with DAG("mindspeed_finetune", schedule=None, doc_md=__doc__, tags=["training"]) as dag:
    finetune(
        engine="mindspeed",
        image="mindspeed-llm:26.1.0",
        model="Qwen/Qwen3-0.6B",
        dataset="sample",
        pvc="trainer-workspace",
        site=Site(hardware="ascend", resources=POD, step_resources=POD),
        training={"learning_rate": 5e-5, "epochs": 3, "global_batch_size": 4},
        asset=Asset("mindspeed_model"),
        form=True,
    )
