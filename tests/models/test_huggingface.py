"""`hf:` models other than classifiers, with tiny random weights."""

import model_fixtures
import pytest
import torch
import transformers
from PIL import Image

from sparsegan.config import ModelOptions, Task
from sparsegan.models import load_model
from sparsegan.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
VISION_SIZES = SIZES | {"image_size": 32, "patch_size": 16}
IMAGES = model_fixtures.make_images(2, (3, 32, 32))
PIL_IMAGES = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES]
IMAGE_SIZE = {"height": 32, "width": 32}


def save_repository(net, *processors):
    for component in (net.eval(), *processors):
        component.save_pretrained("repo")
    return net


def test_match_detection_postprocessing():
    sizes = VISION_SIZES | {"image_size": [32, 32], "num_detection_tokens": 5}
    config = transformers.YolosConfig(**sizes, id2label={0: "cat", 1: "dog"})
    processor = transformers.YolosImageProcessor(size=IMAGE_SIZE)
    net = save_repository(transformers.YolosForObjectDetection(config), processor)
    model = load_model("hf:repo", task=Task.DETECTION)
    output = net(**processor(PIL_IMAGES, return_tensors="pt"))
    expected = processor.post_process_object_detection(output, 0, [(32, 32)] * 2)
    torch.testing.assert_close(model.detect(IMAGES / 255), expected)
    for outputs in (
        model(IMAGES / 255),
        load_model(net, task=Task.DETECTION)(model.prepare_inputs(IMAGES / 255)),
    ):
        torch.testing.assert_close(outputs["scores"][1].amax(1), expected[1]["scores"])
        torch.testing.assert_close(outputs["boxes"][1], expected[1]["boxes"])
    assert model.class_names == ["cat", "dog"]
    with pytest.raises(UserError, match="is a detector: pass --criterion ObjectVanishing"):
        load_model("hf:repo")


def test_match_segmentation_postprocessing():
    config = transformers.SegformerConfig(
        hidden_sizes=[4] * 4,
        depths=[1] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=4,
        num_labels=3,
        initializer_range=1.0,
    )
    processor = transformers.SegformerImageProcessor(size=IMAGE_SIZE)
    net = save_repository(transformers.SegformerForSemanticSegmentation(config), processor)
    model = load_model("hf:repo", task=Task.SEGMENTATION)
    output = net(**processor(PIL_IMAGES, return_tensors="pt"))
    expected = processor.post_process_semantic_segmentation(output, [(32, 32)] * 2)
    assert model(IMAGES / 255).argmax(1).equal(torch.stack(expected))
    assert model.class_names is None


def test_embed_with_class_token_of_classifier():
    net = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_SIZES))
    save_repository(net, transformers.ViTImageProcessor(size=IMAGE_SIZE))
    model = load_model("hf:repo", task=Task.EMBEDDING)
    expected = net.vit(model.prepare_inputs(IMAGES / 255)).last_hidden_state[:, 0]
    torch.testing.assert_close(model(IMAGES / 255), expected)


def test_match_clip_logits_and_embeddings(tmp_path):
    tokens = [
        "<|startoftext|>",
        *(x + y for x in "abcdefghijklmnopqrstuvwxyz." for y in ("", "</w>")),
    ]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    text_config = SIZES | {
        "vocab_size": len(vocabulary),
        "bos_token_id": 0,
        "eos_token_id": len(tokens),
    }
    config = transformers.CLIPConfig(
        text_config=text_config, vision_config=VISION_SIZES, projection_dim=4
    )
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE)
    net = save_repository(transformers.CLIPModel(config), processor, tokenizer)
    (tmp_path / "names.txt").write_text("cat\nsea lion\n")

    def run_reference(net):
        texts = tokenizer(
            ["a photo of a cat.", "a photo of a sea lion."], padding=True, return_tensors="pt"
        )
        return net(**texts, **processor(PIL_IMAGES, return_tensors="pt"))

    model = load_model("hf:repo", ModelOptions(zero_shot_classes="names.txt"))
    assert model.class_names == ["cat", "sea lion"]
    torch.testing.assert_close(
        model(IMAGES / 255), run_reference(net).logits_per_image, atol=1e-3, rtol=0
    )
    embeddings = load_model("hf:repo", task=Task.EMBEDDING)(IMAGES / 255)
    assert torch.cosine_similarity(embeddings, run_reference(net).image_embeds).min() > 0.9999
    tuned = transformers.CLIPModel(config).eval()
    torch.save(tuned.state_dict(), "weights.pt")
    model = load_model(
        "hf:repo", ModelOptions(zero_shot_classes=["cat", "sea lion"], weights="weights.pt")
    )
    torch.testing.assert_close(
        model(IMAGES / 255), run_reference(tuned).logits_per_image, atol=1e-3, rtol=0
    )
    with pytest.raises(UserError, match=r"--zero_shot_classes.*--criterion EmbeddingDistance"):
        load_model("hf:repo")
