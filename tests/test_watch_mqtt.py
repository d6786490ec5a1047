"""The MQTT sink against Mosquitto."""

import socket
import threading

import pytest
from servers import Broker, Certificate, Relay, free_port, wait_for

from patchcanary import PatchcanaryError
from patchcanary.monitor.events import Event
from patchcanary.watch.sinks.delivery import Delivery
from patchcanary.watch.sinks.mqtt import Mqtt


def retained(broker):
    messages, client = broker.subscribe()
    wait_for(lambda: messages)
    client.disconnect()
    return messages[0]


def test_events_wait_for_a_broker_that_was_stopped(tmp_path, keep):
    broker, subscribed = keep(Broker(tmp_path)), threading.Event()
    mqtt = Mqtt(f"mqtt://127.0.0.1:{broker.port}", "guard")
    delivery = keep(Delivery("mqtt", lambda event: (delivery.failures and subscribed.wait(), mqtt(event))))
    wait_for(lambda: mqtt.is_connected)
    broker.close()
    wait_for(lambda: not mqtt.is_connected)
    delivery.add(event := Event("incident_started", "door"))
    wait_for(lambda: delivery.failures)
    broker.start()
    messages, client = broker.subscribe()
    subscribed.set()
    wait_for(lambda: ("guard/events", event.line()) in messages)
    assert ("guard/available", "online") in messages
    mqtt.close()
    wait_for(lambda: messages[-1] == ("guard/available", "offline"))
    client.disconnect()


def test_the_will_of_a_broken_connection_does_not_outlast_the_reconnection(tmp_path, keep):
    broker = keep(Broker(tmp_path))
    network, (messages, client) = keep(Relay(broker.port)), broker.subscribe()
    mqtt = keep(Mqtt(f"mqtt://127.0.0.1:{network.port}", "guard"))
    wait_for(lambda: messages)
    network.cut()
    wait_for(lambda: messages.count(("guard/available", "online")) == 2)
    network.time_out_the_first()
    mqtt(Event("a"))
    assert retained(broker) == ("guard/available", "online")
    client.disconnect()


def test_an_event_that_the_broker_denies_is_not_delivered(tmp_path, keep, caplog):
    broker = keep(Broker(tmp_path, acl="topic readwrite guard/available\n"))
    mqtt = keep(Mqtt(f"mqtt://127.0.0.1:{broker.port}", "guard"))
    wait_for(lambda: mqtt.is_connected)
    with pytest.raises(PatchcanaryError, match="Not authorized"):
        mqtt(Event("a"))
    assert "Not authorized" in caplog.text


def test_a_private_certificate_needs_its_ca_file(tmp_path, keep, caplog):
    authority = Certificate(tmp_path, "authority")
    broker = keep(Broker(tmp_path, certificate=Certificate(tmp_path, "broker", issuer=authority)))
    untrusting = keep(Mqtt(f"mqtts://127.0.0.1:{broker.port}", "a"))
    trusting = keep(Mqtt(f"mqtts://127.0.0.1:{broker.port}", "b", ca_file=authority.path))
    wait_for(lambda: trusting.is_connected and "certificate is not trusted" in caplog.text)
    trusting(Event("a"))
    assert not untrusting.is_connected


def test_the_log_says_why_it_cannot_connect(tmp_path, keep, caplog):
    broker = keep(Broker(tmp_path, anonymous=False))
    keep(Mqtt(f"mqtt://127.0.0.1:{broker.port}", "guard"))
    keep(Mqtt(f"mqtt://127.0.0.1:{free_port()}", "guard"))
    wait_for(lambda: "Not authorized" in caplog.text and "Connection refused" in caplog.text)


def test_a_broker_without_mqtt_5_is_spoken_to_in_3_1_1(keep, caplog):
    listener, versions = keep(socket.create_server(("127.0.0.1", 0))), []
    listener.settimeout(30)
    mqtt = keep(Mqtt(f"mqtt://127.0.0.1:{listener.getsockname()[1]}", "guard"))
    for answer in (b"\x20\x02\x00\x01", b"\x20\x02\x00\x00"):  # CONNACK: wrong version, then accepted.
        connection = keep(listener.accept()[0])
        versions.append(connection.recv(1000).partition(b"MQTT")[2][0])
        connection.sendall(answer)
    wait_for(lambda: mqtt.is_connected)
    assert versions == [5, 4]
    assert "no MQTT 5" in caplog.text
