from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OneDagEach(SimpleAuthManager):
    """The simple manager knows no rights per DAG. Here a viewer may read only the DAG of their own name.

    One with a name such as `no_xcom` may read every DAG, except for that part of it.
    """

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username.startswith("no_"):
            if access_entity and user.username == f"no_{access_entity.name.lower()}":
                return False
        elif user.username != "admin" and details and details.id not in (None, user.username):
            return False
        return super().is_authorized_dag(
            method=method, user=user, access_entity=access_entity, details=details
        )
