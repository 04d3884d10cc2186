"""What a run has spent, and the stop at its budget."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from feddl_torch.errors import BudgetError
from feddl_torch.privacy.accounting import Accountant, Event, epsilon_of

Cost = tuple[Event, int]
"""An event, and how often it happens."""
Charges = Mapping[int, Cost]
"""What a round costs each client that it charges."""


class Ledger:
    """One entry for each round that was started. An entry is never taken back, even if its round fails.

    Attributes:
        epsilon: That of the client who has spent the most, who is `most_spent`.
        journal: Is given each entry before it counts, to keep it.
    """

    def __init__(self, delta: float, budget: float | None, accountant: Accountant = "rdp") -> None:
        self.delta = delta
        self.budget = budget
        self.accountant = accountant
        self.entries = 0
        self.epsilon = 0.0
        self.most_spent: int | None = None
        self.journal: Callable[[Charges], None] = lambda charges: None
        self._accounts: dict[int, Counter[Event]] = {}

    def cost(self, events: Mapping[Event, int]) -> float:
        """The epsilon of these events, by this ledger's accountant and at its delta."""
        return epsilon_of(events, self.delta, self.accountant)

    def client_epsilon(self, client: int) -> float:
        return self.cost(self._accounts.get(client, {}))

    def _accounts_after(self, charges: Charges) -> dict[int, Counter[Event]]:
        return {
            client: self._accounts.get(client, Counter()) + Counter({event: times})
            for client, (event, times) in charges.items()
        }

    def affords(self, charges: Charges) -> bool:
        accounts = self._accounts_after(charges).values()
        return self.budget is None or all(self.cost(events) <= self.budget for events in accounts)

    def charge(self, charges: Charges) -> None:
        if not self.affords(charges):
            raise BudgetError(
                f"after {self.entries} rounds, the next would pass the budget of epsilon={self.budget:g}; "
                "to train for longer, start again with more rounds"
            )
        self.journal(charges)
        self.replay([charges])

    def replay(self, entries: Iterable[Charges]) -> None:
        """Count entries that have been spent, whatever the budget."""
        charged: dict[int, object] = {}
        for charges in entries:
            self._accounts.update(self._accounts_after(charges))
            self.entries += 1
            charged.update(charges)
        for client in charged:
            if (spent := self.client_epsilon(client)) >= self.epsilon:
                self.epsilon, self.most_spent = spent, client
