"""The catalogue's data sets as DataModules."""

from arborec.datamodules.datamodule import InteractionDataModule


class Grocery(InteractionDataModule):
    default_source = "grocery"


class Kindle(InteractionDataModule):
    default_source = "kindle"


class Pinterest(InteractionDataModule):
    default_source = "pinterest"


class Yelp(InteractionDataModule):
    default_source = "yelp"


class AmazonCD(InteractionDataModule):
    default_source = "amazon-cd"


class AmazonBook(InteractionDataModule):
    default_source = "amazon-book"


class Yelp2020(InteractionDataModule):
    default_source = "yelp2020"


class Gowalla(InteractionDataModule):
    default_source = "gowalla"


class Yelp2018(InteractionDataModule):
    default_source = "yelp2018"


class MovieLens1M(InteractionDataModule):
    default_source = "ml-1m"
