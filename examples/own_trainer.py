"""Train Arborec's module with a custom Lightning Trainer."""

from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import arborec

seed_everything(1)
module, data = arborec.build("grocery", backbone="lightgcn", ssl="simgcl")

checkpoint = ModelCheckpoint(monitor="valid/ndcg@20", mode="max")
trainer = Trainer(
    max_epochs=10,
    check_val_every_n_epoch=5,
    logger=CSVLogger("runs"),  # or WandbLogger()
    callbacks=[checkpoint, LearningRateMonitor()],
)
trainer.fit(module, datamodule=data)
trainer.test(datamodule=data, ckpt_path="best")

module = arborec.ArborecModule.load_from_checkpoint(checkpoint.best_model_path)
recommendations = module.recommender().recommend("1")
print(recommendations.to_pylist())
