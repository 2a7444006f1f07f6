"""The old home of what is now in diagnostics/."""

from gradsight.diagnostics.losses import is_gathered as is_gathered
from gradsight.diagnostics.losses import what_it_holds as what_it_holds
from gradsight.diagnostics.phrases import named as named
