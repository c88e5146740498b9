"""The examples in jobs/ that use Hugging Face's libraries, as whole sweeps."""

import pytest

import raydp
from tests.support.helpers import ROOT, history

pytestmark = pytest.mark.slow


def test_the_text_classifier_on_a_tiny_model_from_a_folder(warm, tmp_path, client):
    import mlflow

    from tests.support.models import heads

    model = heads.model("sequence", dropout=0.1).bert
    model.save_pretrained(tmp_path)
    heads.tokenizer().save_pretrained(tmp_path)
    short = [f"args.name={tmp_path}", "lr=0.01", "train_samples=128", "test_samples=64", "target=0.01"]
    result = raydp.sweep(raydp.Job.load(ROOT / "jobs/text-classifier.yaml", *short))
    assert [trial.status for trial in result.trials] == ["finished"] * 2
    assert "to validation_f1 0.01" in result.answer[0]
    assert history(client, result.trials[0].run_id, "learning_rate")[1] == 0.01
    mlflow.set_tracking_uri(result.tracking_uri)
    logged = mlflow.pytorch.load_model(f"runs:/{result.recommendation.run_id}/model")
    mlflow.set_tracking_uri(None)
    assert type(logged).__name__ == "BertForSequenceClassification"


def test_the_streamed_language_model(warm):
    short = ["args.width=16", "args.layers=1", "lr=0.03", "steps=24", "eval_steps=12", "test_samples=32", "target=200"]
    result = raydp.sweep(raydp.Job.load(ROOT / "jobs/streamed-language-model.yaml", *short, "warmup_steps=2"))
    table = result.to_pandas()
    assert list(table.status) == ["finished"] * 2 and "sec_per_epoch" not in table
    assert (table.tokens_per_sec / table.samples_per_sec).between(20, 64).all()
    assert (table.validation_perplexity < 100).all() and "to validation_perplexity 200" in result.answer[0]
