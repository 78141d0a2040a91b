import torch
from retriever import DenseRetriever
from trainer import RetrieverTrainer
from transformers import TrainingArguments, set_seed


def main():
    set_seed(0)
    model = DenseRetriever.build(rank=4)
    rows = [{"query": torch.randint(3, 64, (5,)), "passage": torch.randint(3, 64, (9,))} for _ in range(12)]
    args = TrainingArguments(
        output_dir="runs/retriever",
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        save_strategy="no",
        report_to="none",
    )
    RetrieverTrainer(model=model, args=args, train_dataset=rows).train()
    model.eval()
    print(model.expand_query(rows[0]["query"][None]).tolist())


if __name__ == "__main__":
    main()
